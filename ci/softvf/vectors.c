/* When descriptors are written back, and interrupts raised.
 *
 * The card holds descriptors until four fill a line, or their vector's timer runs out. That runs while the interrupt is
 * enabled, and with WB_ON_ITR, which the 700 series lacks (`iavf_enable_wb_on_itr`). An interrupt disables itself. */
#include "model.h"

#include <sys/eventfd.h>

enum { INTERRUPT_ENABLED = 1, WB_ON_ITR = 1 << 30 };

static uint32_t *control_of(struct vf *vf, int vector)
{
	return REGISTER(vf, vector ? VECTOR_1_CONTROL + 4 * (vector - 1) : VECTOR_0_CONTROL);
}

void flush(struct vf *vf, struct queue *queue)
{
	for (struct write_back *it = queue->held; vf->is_master && it < queue->held + queue->held_count; it++) {
		it->at[0] = it->words[0];
		STORE(&it->at[1], it->words[1]);
	}
	if (queue->held_count && queue->vector >= 0)
		vf->now.pending_vectors |= 1 << queue->vector;
	queue->held_count = 0;
}

void write_back(struct vf *vf, struct queue *queue, struct write_back descriptor, bool ends_line)
{
	queue->held[queue->held_count++] = descriptor;
	if (ends_line || queue->held_count == LENGTH(queue->held))
		flush(vf, queue);
}

void run_vectors(struct vf *vf)
{
	for (unsigned i = 0; i < 2 * vf->pairs; i++) {
		struct queue *queue = (i % 2 ? vf->now.tx : vf->now.rx) + i / 2;

		if (queue->held_count && queue->vector >= 0 && LOAD(control_of(vf, queue->vector)) & (INTERRUPT_ENABLED | (vf->is_ice ? WB_ON_ITR : 0)))
			flush(vf, queue);
	}
	for (int vector = 0; vf->now.pending_vectors && vector < MAX_VECTORS; vector++)
		if (vf->now.pending_vectors >> vector & 1 && vf->interrupts[vector] >= 0 &&
		    __atomic_fetch_and(control_of(vf, vector), ~INTERRUPT_ENABLED, __ATOMIC_SEQ_CST) & INTERRUPT_ENABLED) {
			vf->now.pending_vectors &= ~(1 << vector);
			eventfd_write(vf->interrupts[vector], 1);
		}
}
