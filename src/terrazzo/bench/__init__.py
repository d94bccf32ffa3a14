"""Terrazzo's operators beside their peers. The interface is `terrazzo bench`; no name here is public."""

__all__: list[str] = []
