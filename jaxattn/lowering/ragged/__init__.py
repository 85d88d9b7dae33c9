"""The primitive of ragged products."""
