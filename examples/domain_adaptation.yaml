_BASE_: quickstart
IMPORTS: [domain_adaptation.py]
SOLVER:
  STEP: adapt
