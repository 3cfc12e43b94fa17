// A behavioural stand-in for finn-hlslib, with the names and template arguments that FINN's generators use.
// It computes in the generated types, so a type that is too narrow wraps here as it would there.
#pragma once
#include "words.h"
#include "activations.h"
#include "matrices.h"
#include "pools.h"
#include "movement.h"
#include "normalizations.h"
