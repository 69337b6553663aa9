"""What happens to a request, decided without any I/O and without reading a clock."""
