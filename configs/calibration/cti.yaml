# The highest-density region of a law, in several pieces where it has several modes.
name: CTI
per_row: true  # false gives the least mean volume, by covering hard rows less often
