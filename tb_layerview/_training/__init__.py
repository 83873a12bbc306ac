"""The training engine. A framework gathers facts; every decision on them is made here."""
