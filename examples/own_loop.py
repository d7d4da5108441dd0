"""The game of guess_number.py, as an agent that was written against the OpenAI API."""

import random


async def play(client, task, seed):
    secret = random.Random(seed).randint(1, 7)
    messages = [{"role": "user", "content": "Guess my number, from 1 to 7."}]
    for _ in range(3):
        completion = await client.chat.completions.create(
            model="policy", messages=messages, extra_body={"choices": list("1234567")}
        )
        reply = completion.choices[0].message
        if int(reply.content) == secret:
            return {"reward": 1.0, "success": True}
        messages += [reply, {"role": "user", "content": "Higher." if int(reply.content) < secret else "Lower."}]
    return {"reward": 0.0, "success": False}
