"""The PTX emulator's own steps and its loop, in Terrazzo's language."""
