#pragma once
typedef struct Stream* cudaStream_t;
