"""The experiments behind `fedjax-value`, and the parts that other scripts share with them."""
