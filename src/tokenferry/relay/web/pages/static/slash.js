// From /llm every relative URL would miss the relay. From /llm/ they all reach it.
if (!location.pathname.endsWith("/")) {
  location.replace(`${location.origin}${location.pathname}/${location.search}${location.hash}`);
}
