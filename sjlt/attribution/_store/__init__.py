"""The folder of a store. docs/store.md defines it."""
