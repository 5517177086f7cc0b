"""Gin, made strict: read files, check and apply their bindings, and write down the result."""
