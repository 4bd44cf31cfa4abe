"""Studies: several arms, each trained and tested with several seeds, and then compared."""
