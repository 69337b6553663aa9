"""HTTP and WebSocket routes. Each parses, delegates and renders."""
