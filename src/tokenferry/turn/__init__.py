"""The one vocabulary: a request's parts, a reply's events, and failures by whose fault they are.

Every dialect is read into these types and written from them, so no dialect knows another.
"""
