"""What a model's layers ask for: test_stock.py shows the bugs, and the others show the fixes."""
