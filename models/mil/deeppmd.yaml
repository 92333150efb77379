# A gated attention branch for each target. The paper's inputs: --target origin,nature --covariates age,sex
like: toad
architecture: deeppmd
