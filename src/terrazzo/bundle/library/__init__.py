"""Terrazzo's operators as a bundle offers them: the functions, the layers, and the cases that build them."""
