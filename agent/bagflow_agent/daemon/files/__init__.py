"""How agents get the listings and files of a bag's home, and how they answer for a home."""
