"""A subpackage per API: read and write its requests, streams, errors and model lists."""
