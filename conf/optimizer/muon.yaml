# Muon trains the hidden matrices and AdamW trains the rest.
# Muon's update is scaled to the size of AdamW's, so the same learning rates work.
name: muon
