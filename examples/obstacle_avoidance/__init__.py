"""The case study of Keller (2024): DDPG on Simple-OA, explained by every method."""
