"""What happens between ranks: their collectives matched up, on one clock, and who holds the others up."""
