/* The parts of frames.c that ../softvf uses too. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

struct headers {
	unsigned type, l3, l4, end, protocol, tci;
	bool tagged, fragment;
};

unsigned be16_at(const uint8_t *);
void put_be16(uint8_t *, unsigned);
struct headers parse(const uint8_t *frame, unsigned len);
void fill_checksums(uint8_t *frame, unsigned len, bool l3, bool l4);
void segment(const uint8_t *whole, unsigned len, unsigned size, void (*each)(void *, const uint8_t *, unsigned), void *user);
uint32_t toeplitz(const uint8_t *key, const uint8_t *input, unsigned len);
