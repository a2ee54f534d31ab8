"""The layers that keep what the tables said. No request reads them."""
