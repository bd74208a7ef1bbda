"""The folder of a store. docs/store-format.md defines it."""
