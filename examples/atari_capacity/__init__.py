"""The Atari agent of Sullivan and Longo (2023), for any of their games and replay capacities."""
