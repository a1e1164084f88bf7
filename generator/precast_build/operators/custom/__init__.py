"""The operators that users define."""
