"""CPU code that runs a GPU kernel one thread at a time, and checks everything that it does."""
