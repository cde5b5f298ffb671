"""`thinwire plan`: which method reaches a loss soonest on given machines, and the commands that start it."""
