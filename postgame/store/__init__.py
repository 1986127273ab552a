"""The run format: schema, writing and reading."""
