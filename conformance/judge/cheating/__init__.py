"""Finding out who computed a result, and what else a solution touched."""
