"""The methods that train no language model: Disco103 and the GSPO lab."""
