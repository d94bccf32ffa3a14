"""Steps, in Terrazzo's language, that take a wave of either emulator."""
