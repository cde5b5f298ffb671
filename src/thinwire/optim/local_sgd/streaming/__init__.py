"""Under `bits`, fragments are in flight while the steps go on."""
