"""`Storage` as a PostgreSQL database, which replicas share. It needs the extra `postgres`."""
