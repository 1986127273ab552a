"""One module per family of tables: its Altair figures, and the panels that show them."""
