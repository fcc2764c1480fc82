"""Back ends differ only in how tiles move and multiply. `dispatch` chooses among them."""
