_BASE_: quickstart
IMPORTS: [two_phases.py]
MODEL:
  ALLOW_UNUSED_PARAMETERS: True
SOLVER:
  HOOKS: [second_phase]
