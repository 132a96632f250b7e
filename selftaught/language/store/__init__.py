"""The cache behind `corpus.py`: its entries, the order of the documents, their packing, and the table of them."""
