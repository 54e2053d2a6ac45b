"""One generator for each op, written from its specification. Importing a module registers them."""
