"""From a table's records to the rows that a task trains on: which columns to read, and how to join them."""
