"""Offers agents the packages of the environment from which a bag was submitted."""
