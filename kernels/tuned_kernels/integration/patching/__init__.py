"""`patch`: recognising a model's layers by what they compute, and swapping in our fused ops."""
