// The checks that are compiled for each instruction set. Each returns its number of failures.
#pragma once

int check_vector_math();
int check_vector_memory();
