"""One loop that trains and evaluates every task."""
