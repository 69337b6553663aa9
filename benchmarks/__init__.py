"""tokenferry measured beside a direct connection and its peers. README.md gives the method."""
