"""The geometry of the pictures. Templates turn it into SVG, and the style sheet colours it."""
