"""Ties the holdings, runs, hand-overs and gangs of one agent together, and winds them down when it leaves."""
