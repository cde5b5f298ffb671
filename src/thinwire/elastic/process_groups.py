from thinwire.elastic.connection import Connection  # noqa: F401 (until its callers have moved)
