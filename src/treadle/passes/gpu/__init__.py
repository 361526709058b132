"""The passes that turn a bound stage into a GPU kernel."""
