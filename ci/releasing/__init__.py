"""The steps of `ci/release` that are easier in Python."""
