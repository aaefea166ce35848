"""The event log: what servers were told, in SQLite or in Redis, and the table that training reads from it."""
