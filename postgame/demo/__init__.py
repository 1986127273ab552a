"""The Simple-OA task and the small DDPG behind ``postgame demo``."""
